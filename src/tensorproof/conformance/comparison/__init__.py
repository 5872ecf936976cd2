"""`compare`: any function on two devices, with each op judged on the inputs that it got."""
