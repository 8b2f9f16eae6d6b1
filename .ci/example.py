"""Runs a README's Python example against `replaysvc serve`, as this interpreter has them."""

import re
import subprocess
import sys
from pathlib import Path

(code,) = re.findall(r"```python\n(.*?)```", Path(sys.argv[1]).read_text(), re.S)
command = [Path(sys.executable).with_name("replaysvc"), "serve", "--store", "store", "--port", "0"]
with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
    try:
        for line in server.stderr:
            print(line, end="")
            if url := re.search(r"http://127\.0\.0\.1:\d+", line):
                break
        else:
            sys.exit("the server did not start")
        subprocess.run(
            [sys.executable, "-c", code.replace("http://127.0.0.1:8765", url[0])], check=True
        )
    finally:
        server.terminate()
print(f"{sys.argv[1]} runs on Python {sys.version.split()[0]}")
