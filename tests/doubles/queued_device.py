"""A device that works off a queue, as a GPU does, on a virtual clock."""


class QueuedDevice:
    """Stands in for `torch.cuda`. A launch returns at once, and only `synchronize` moves the host's clock."""

    def __init__(self):
        self.now = self.free_at = 0.0
        device = self

        class Event:
            def __init__(self, enable_timing=False):
                self._is_timed = enable_timing

            def record(self):
                self.at = max(device.now, device.free_at)

            def synchronize(self):
                device.now = max(device.now, self.at)

            def query(self):
                return self.at <= device.now

            def elapsed_time(self, end):
                assert self._is_timed and end.at <= device.now, "the device has not got there yet"
                return 1e3 * (end.at - self.at)

        self.Event = Event

    def launch(self, seconds):
        """Returns how long the device stood idle before it."""
        idle = max(self.now - self.free_at, 0.0)
        self.free_at += idle + seconds
        return idle
