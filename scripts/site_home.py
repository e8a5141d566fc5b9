"""A MkDocs hook that makes the README the site's home page."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = Path(config.config_file_path).with_name("README.md").read_text(encoding="utf-8")
    # The README's links start at the repository's root, and the site's at docs/.
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    return files
