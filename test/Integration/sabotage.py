"""Runs a compiled module on the emulator with instructions of its PTX rewritten."""

import re

from conftest import BIN


def read_launches(trace):
    return re.findall(r"^launch (\S+)", trace.read_text(), re.M)


class Sabotage:
    def __init__(self, tool, module, inputs, emulator_options=()):
        self.tool, self.module, self.inputs, self.options = tool, module, inputs, emulator_options
        self.image = module.read_bytes()
        (self.ptx,) = (text for text in self.image.split(b"\0") if b".visible .entry" in text)
        trace = module.with_name("trace")
        self.run("--trace", trace, status=0)
        self.launched = read_launches(trace)

    def run(self, *options, status):
        command = [BIN / "moe-run", self.module, "--inputs", self.inputs]
        return self.tool("moe-emulate", *self.options, *options, *command, status=status).stderr

    def find(self, kernel, pattern):
        start = self.ptx.index(f".entry {kernel}(".encode())
        end = (self.ptx + b".entry").index(b".entry", start + 1)
        matches = list(re.compile(pattern).finditer(self.ptx, start, end))
        assert matches, pattern
        return matches

    def replace(self, matches, template):
        """Gives the emulator's report. Comments make room, as the text must keep its size."""
        edited = self.ptx
        for match in reversed(matches):
            edited = edited[: match.start()] + match.expand(template) + edited[match.end() :]
        edited = re.sub(rb"// .globl.*", b"", edited).ljust(len(self.ptx))
        assert len(edited) == len(self.ptx)
        self.module.write_bytes(self.image.replace(self.ptx, edited))
        return self.run(status=1)
