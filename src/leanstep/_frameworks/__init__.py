"""All that must know another framework, in one file for each.

These files hold the refusals, and the few looks at the call stack that have no substitute. The
core asks them through `checks`, or by a plain question such as `ddp.averages_any`.
"""
