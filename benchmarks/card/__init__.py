"""Real servers of the paper's sizes with recorded acceptance, on a real card or an emulated one.

The modules that a server loads use nothing of `spectre.sim`, so that they also run with another checkout.
"""
