"""Bundle a small generated project."""

from textwrap import dedent

from rankfill.export.bundler import bundle_algorithm
from rankfill.export.source_index import SourceIndex


def bundle_sources(algorithm, shared="", documented_classes=()):
    """Return the export of ``solve`` in `algorithm`, which can import `shared` as ``kernels.shared``."""
    sources = {"algorithms.solve": dedent(algorithm), "kernels.shared": dedent(shared)}
    return bundle_algorithm(SourceIndex(sources.__getitem__), "solve", documented_classes)


def execute_source(source):
    """Execute `source`, and return its global variables."""
    namespace = {"__name__": __name__}
    exec(source, namespace)
    return namespace
