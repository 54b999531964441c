"""What a user can catch. Each message names the cause and, where there is one, the setting to change."""


class QwlabError(Exception):
    """Base of every error that bad input, files or settings cause."""


class ConfigError(QwlabError):
    """A setting is malformed, or asks for something that this machine or this release lacks."""


class CheckpointError(QwlabError):
    """A model's files are absent, damaged or of a kind that qwlab does not run."""


class DownloadError(CheckpointError):
    """A hub id could not be fetched."""


class BudgetError(QwlabError):
    """A model or a request does not fit the memory or the length limit."""


class RequestError(QwlabError):
    """A prompt, an option or a sequence id is not valid."""


class EngineError(QwlabError):
    """The engine is not ready, is closed, or could not compute an answer."""
