//! Keeps the packages' recipes and the manual true to the source. `verify` tests the packages.

mod manual;

use std::fs;
use weft_testing::{assert_generated, root};

fn read(relative: &str) -> String {
    fs::read_to_string(root().join(relative)).unwrap_or_else(|cause| panic!("{relative}: {cause}"))
}

#[test]
fn generated_versions_of_the_packages_are_the_workspace_s() {
    for (file, before, after) in [
        ("debian/changelog", "nccl-weft (", ')'),
        ("packaging/conda/recipe.yaml", "version: \"", '"'),
        ("packaging/vcpkg/nccl-weft/vcpkg.json", "\"version\": \"", '"'),
    ] {
        let text = read(file);
        let (head, rest) = text.split_once(before).unwrap();
        let (_, tail) = rest.split_once(after).unwrap();
        let version = env!("CARGO_PKG_VERSION");
        assert_generated(file, &format!("{head}{before}{version}{after}{tail}"));
    }
}
