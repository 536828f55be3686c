"""Adapters for the Ray Tune distributions, searchers and schedulers that a study passes to `Run.search`.

The searchers and schedulers are not given to the Tuner, which pools all searches of a stage and never sees a trial that
is read from the run directory. Each search drives its own copy of them on the driver.
"""
