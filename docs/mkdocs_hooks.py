"""Hooks for MkDocs, which give the site the repository's layout, so that links work in both."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
LANGUAGES = {".py": "python", ".yaml": "yaml", ".sbatch": "bash"}


def on_files(files, config):
    for file in [file for file in files if file.src_dir == config.docs_dir]:
        files.remove(file)
    for pattern in ("README.md", "CONTRIBUTING.md", "docs/*.md", "docs/*.svg", "docs/*.css"):
        for name in names(pattern):
            files.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    for ending, language in LANGUAGES.items():
        for name in names(f"examples/**/*{ending}"):
            page = f"# `{name}`\n\n````{language}\n{(ROOT / name).read_text('utf-8')}````\n"
            files.append(File.generated(config, f"{name}.md", content=page))
    return files


def on_page_markdown(markdown, **_):
    """A link to an example leads to its page."""
    return re.sub(r"(\]\((?:\.\./)?examples/[^)]+)\)", r"\1.md)", markdown)


def names(pattern):
    return [path.relative_to(ROOT).as_posix() for path in sorted(ROOT.glob(pattern))]
