"""Runs the stages that compute a value for each row or column.

A *line* is a row or a column. The values for the lines of many parameters lie side by side in flat
tensors. So a few launches or tensor operations, and one collective for each dimension of the mesh,
serve all those parameters.
"""
