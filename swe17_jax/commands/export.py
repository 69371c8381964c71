from swe17_jax.commands.flags import parse
from swe17_jax.run.exporting import ExportConfig, export


def main(title: str, argv: list[str]) -> None:
    config = parse(title, argv, ExportConfig())
    manifest = export(config)
    print(
        f"Wrote version {manifest.version} (step {manifest.step}, digest {manifest.digest}) to {config.out}"
    )
