"""Rules for the ops that trust their data, and the wrapping that applies them before a launch."""
