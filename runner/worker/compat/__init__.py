"""Every difference between versions of the libraries under test, and every change that we make to them."""
