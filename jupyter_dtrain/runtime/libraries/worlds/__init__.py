"""Makes `Trainer`, Accelerate and Lightning form one world of all the job's ranks."""
