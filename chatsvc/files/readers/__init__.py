"""The readers of files. They run only in a process of their own, which `Decoder` starts."""
