"""What the user meets in a notebook: the magics, protection, the widget and its HTML."""
