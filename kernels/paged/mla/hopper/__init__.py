"""The MLA kernel for Hopper, in Gluon."""
