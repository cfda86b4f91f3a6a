"""Real servers of the paper's sizes with recorded acceptance, on a real card or an emulated one."""
