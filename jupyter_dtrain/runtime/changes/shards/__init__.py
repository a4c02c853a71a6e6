"""Brings back torch's sharded tensors and models as plain ones, without any collective.

Each rank saves its own shards (`saving`), with where they lie in the whole (`layouts`) and the paths by which
its variables reach them (`paths`). In the results, a sharded value is a call that the submitting machine
answers from those files (`joining`). So it makes no difference how the code ended, or whether its process
group still exists.
"""
