"""``leanstep compare``, which runs a command with its own optimizer and with leanstep's.

`observer`, `saving` and `controls` work inside the command's processes. `running` starts those,
`results` reads what they leave, `verdict` judges it, and `report` prints it.
"""
