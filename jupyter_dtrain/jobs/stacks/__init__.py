"""Where the ranks of a job are: asked for by a user, or by the follower when the job makes no progress."""
