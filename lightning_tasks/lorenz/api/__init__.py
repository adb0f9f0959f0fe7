"""``lt.forecast`` and ``lt.assimilate``: they find a run, pose the job, and print and write its result."""
