"""A loopback relay with the delay and the bandwidth of a real link, such as an SSH tunnel."""

import asyncio
import contextlib
import threading

_PIECE = 8192


class SlowLink:
    """All connections share the bandwidth toward the client. `received` counts those bytes."""

    def __init__(self, port, megabits=10.0, round_trip=0.05):
        self._target, self._rate, self._delay = port, megabits * 1e6 / 8, round_trip / 2
        self.received, self._free_at = 0, 0.0

    def __enter__(self):
        ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(ready)), daemon=True)
        self._thread.start()
        ready.wait()
        return self

    def __exit__(self, *exception):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    async def _serve(self, ready):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        listener = await asyncio.start_server(self._relay, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        ready.set()
        await self._stop.wait()
        listener.close()

    async def _relay(self, reader, writer):
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            # Opening a connection takes a round trip of its own.
            await asyncio.sleep(2 * self._delay)
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
            with contextlib.closing(far_writer):
                ways = self._carry(reader, far_writer, False), self._carry(far_reader, writer, True)
                tasks = list(map(asyncio.create_task, ways))
                await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
                for task in tasks:
                    task.cancel()

    async def _carry(self, reader, writer, limited):
        def deliver(piece):
            if not writer.is_closing():
                writer.write(piece)

        with contextlib.suppress(OSError):
            while piece := await reader.read(_PIECE):
                sent = now = self._loop.time()
                if limited:
                    sent = self._free_at = max(self._free_at, now) + len(piece) / self._rate
                    self.received += len(piece)
                self._loop.call_at(sent + self._delay, deliver, piece)
                # A little is queued ahead, so that the timers' lateness does not slow the link.
                await asyncio.sleep(sent - now - 0.01)
            await asyncio.sleep(2 * self._delay)
