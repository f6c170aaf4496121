//! Keeps `docs/settings.md` equal to the declarations.

const INTRODUCTION: &str = "\
# Settings

<!-- Generated from the declarations in the source by `make generate`. -->

Weft needs no settings. It reads these from the environment once, when NCCL first starts it, so they
also work in `nccl.conf`.

- A value may have spaces or quotes around it, and a carriage return after it. Letter case matters
  only in device names and paths. An
  empty value counts as unset, except in `WEFT_KEY_FILE`.
- Sizes take units, all binary: `4M`, `4MB` and `4MiB` are equal.
- A bad value stops Weft from starting, with a warning that names the variable and the valid choices.
  NCCL then falls back to its own transports, unless `NCCL_NET=weft` makes that an error or there
  is a [key](security.md#no-fallback-to-the-clear).
- An unknown name that starts with `WEFT_` gets a warning. `NCCL_DEBUG=WARN` shows warnings.
";

fn table(title: &str, wanted: impl Fn(&str) -> bool) -> String {
    let mut text =
        format!("\n## {title}\n\n| Variable | Default | Values | Effect |\n|---|---|---|---|\n");
    for setting in weft_bundle::settings().into_iter().filter(|setting| wanted(setting.name)) {
        let default = match setting.default {
            "" => "unset".to_owned(),
            value => format!("`{value}`"),
        };
        let cells = [&format!("`{}`", setting.name), &default, &(setting.expected)(), setting.help];
        text += &format!("| {} |\n", cells.map(|cell| cell.replace('|', "\\|")).join(" | "));
    }
    text
}

#[test]
fn generated_settings_page_is_current() {
    let own = table("Weft's own", |name| name.starts_with("WEFT_"));
    let honoured = table("Shared with NCCL and launchers", |name| !name.starts_with("WEFT_"));
    weft_testing::assert_generated("docs/settings.md", &format!("{INTRODUCTION}{own}{honoured}"));
}
