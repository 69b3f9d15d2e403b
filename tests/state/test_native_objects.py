"""An extension's object whose pickle hook leaves out what its properties show."""

import shutil
import subprocess
import sysconfig

import pytest

SOURCE = r"""
#include <Python.h>
#include <structmember.h>
typedef struct { PyObject_HEAD double rate; long calls; } Meter;
static PyObject *reduce(PyObject *self, PyObject *_) { return Py_BuildValue("O()", Py_TYPE(self)); }
static PyObject *call(PyObject *self, PyObject *_) { ((Meter *)self)->calls++; Py_RETURN_NONE; }
static PyMethodDef methods[] = {
    {"__reduce__", reduce, METH_NOARGS}, {"call", call, METH_NOARGS}, {NULL}};
static PyMemberDef members[] = {
    {"rate", T_DOUBLE, offsetof(Meter, rate)},
    {"calls", T_LONG, offsetof(Meter, calls), READONLY},
    {NULL}};
static PyTypeObject type = {
    PyVarObject_HEAD_INIT(NULL, 0) "meters.Meter", sizeof(Meter),
    .tp_new = PyType_GenericNew, .tp_methods = methods, .tp_members = members};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "meters"};
PyMODINIT_FUNC PyInit_meters(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddType(module, &type);
    return module;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_property_is_copied_if_it_can_be_set_and_named_if_not(book):
    build = ["cc", "-shared", "-fPIC", "-I", sysconfig.get_path("include"), "-x", "c", "-"]
    subprocess.run([*build, "-o", book.home / "meters.so"], input=SOURCE.encode(), check=True)
    book.ok("import importlib; importlib.invalidate_caches()")
    book.ok("import meters; meter = meters.Meter(); meter.rate = 0.5; alias = meter")
    doubled = book.ok("%%cudaguard\nmeter.rate *= 2; meter.rate")
    assert (doubled.result, doubled.notes, book.value("alias.rate")) == ("1.0", [], 1.0)
    book.ok("meter.call()")
    (said,) = book.ok("%%cudaguard\nmeter.rate").notes
    assert "`meter` leaves out `calls`" in said
