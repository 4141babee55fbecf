"""The HTML report and TensorBoard's tab "Jobs", which are made from one model and the same templates.

TensorBoard imports this package at every start, so this file imports nothing.
"""
