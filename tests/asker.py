"""A stand-in for the engine that is asked for a server's layers."""


class Asker:
    def __init__(self, answer):
        self._answer = answer

    def layers(self, files, flags):
        assert "config.json" in files
        if isinstance(self._answer, Exception):
            raise self._answer
        return self._answer[flags]
