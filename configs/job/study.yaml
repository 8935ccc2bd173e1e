# @package _global_
# The function returns a list of table rows and a dict of figures.
study:
  _target_: ???
