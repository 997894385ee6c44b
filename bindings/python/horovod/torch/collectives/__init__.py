"""One module for each collective, with all its forms and its gradient.

The blocking forms are called in tight loops, where each Python call is a noticeable part of the
cost. So they call the extension directly, and enter autograd only when a gradient is needed.
"""
