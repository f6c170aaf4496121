//! The files of a new project. The templates are a working project whose name is `acme`.

use super::Language;

pub struct File {
    pub path: &'static str,
    pub text: String,
}

pub struct Project<'a> {
    pub name: &'a str,
    pub language: Language,
    /// The keys of Cargo's dependency on the kit.
    pub kit: &'a str,
    pub maintainer: &'a str,
    pub date: &'a str,
}

macro_rules! template {
    ($path:expr) => {
        include_str!(concat!("../../templates/", $path))
    };
}

/// Cargo and git would act on templates that had their real names.
const COMMON: &[(&str, &str)] = &[
    (".gitignore", template!("common/gitignore")),
    ("Makefile", template!("common/Makefile")),
    ("README.md", template!("common/README.md")),
    ("debian/changelog", template!("common/debian/changelog")),
    ("debian/control", template!("common/debian/control")),
    ("debian/rules", template!("common/debian/rules")),
    ("debian/source/format", template!("common/debian/source/format")),
    ("tests/check", template!("common/tests/check")),
];

const RUST: &[(&str, &str)] = &[
    ("Cargo.toml", template!("rust/Cargo.toml.in")),
    ("build.rs", template!("rust/build.rs")),
    ("rustfmt.toml", "use_small_heuristics = \"Max\"\n"),
    ("src/lib.rs", template!("rust/src/lib.rs")),
    ("src/link.rs", template!("rust/src/link.rs")),
];

const C: &[(&str, &str)] = &[("src/plugin.c", template!("c/src/plugin.c"))];

impl Project<'_> {
    pub fn files(&self) -> Vec<File> {
        let own = if self.language == Language::Rust { RUST } else { C };
        let file = |&(path, template)| File { path, text: self.fill(template) };
        COMMON.iter().chain(own).map(file).collect()
    }

    fn fill(&self, template: &str) -> String {
        // Anchors mark what the manual quotes.
        let is_kept = |line: &&str| !line.trim_start().starts_with("// ANCHOR");
        let text: String = template.split_inclusive('\n').filter(is_kept).collect();
        let (build, rules, depends) = match self.language {
            Language::Rust => (template!("rust/build.mk"), template!("rust/rules.mk"), ""),
            Language::C => (template!("c/build.mk"), "", "libweft-dev, pkgconf, "),
        };
        // The name goes first, since a path or an address may well contain "acme".
        text.replace("acme", self.name)
            .replace("@BUILD@\n", build)
            .replace("@RULES@", rules)
            .replace("@BUILD_DEPENDS@", depends)
            .replace("@DATE@", self.date)
            .replace("@MAINTAINER@", self.maintainer)
            .replace("@KIT@", self.kit)
    }
}
