"""Which curves and crosses a model gets, and the text that names them."""
