"""The way of a call: request, routing, binding, launch and result."""
