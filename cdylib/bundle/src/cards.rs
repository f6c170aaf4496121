//! Warns a host that has an RDMA card and ends up on a transport that is several times slower.

use std::fs;
use std::path::Path;
use weft_core::{Env, Report, Verdict};

/// The PCI classes of InfiniBand controllers, and of fabric controllers such as Omni-Path's.
const PCI_CLASSES: [&str; 3] = ["0x0207", "0x0208", "0x0c06"];

/// For a card that only libfabric drives well, when libfabric failed for `cause`.
///
/// `NCCL_IB_DISABLE` is no excuse here: jobs on these fabrics set it to keep NCCL off verbs.
pub fn warn_of_native(transport: &str, cause: &str, report: &mut Report) {
    let reason = format!(
        "this host has an EFA, Slingshot or Omni-Path card but uses {transport}. libfabric: {cause}"
    );
    report.add(Verdict::Warning, "transport", reason).remedy(format!(
        "set WEFT_LIBFABRIC_PREFIX to a libfabric with the card's provider, or \
         WEFT_TRANSPORT={transport} if that is meant"
    ));
}

/// `reasons` say why each other transport was not taken.
pub fn warn_of_unused(sysfs: &Path, env: &Env, reasons: &[String], report: &mut Report) {
    let cards = rdma_cards(sysfs);
    if cards.is_empty() || weft_verbs::is_disabled(env).unwrap_or(false) {
        return;
    }
    let reason =
        format!("this host has RDMA ({}) but uses TCP. {}", cards.join(", "), reasons.join(". "));
    report
        .add(Verdict::Warning, "transport", reason)
        .remedy("if TCP is meant, set WEFT_TRANSPORT=tcp");
}

/// A card whose driver is missing shows only on the PCI bus.
fn rdma_cards(sysfs: &Path) -> Vec<String> {
    let entries = |folder| fs::read_dir(sysfs.join(folder)).into_iter().flatten().flatten();
    let is_rdma = |function: &fs::DirEntry| {
        let class = fs::read_to_string(function.path().join("class")).unwrap_or_default();
        PCI_CLASSES.iter().any(|rdma| class.starts_with(rdma))
    };
    let mut cards: Vec<_> = entries("class/infiniband").chain(entries("class/cxi")).collect();
    if cards.is_empty() {
        cards.extend(entries("bus/pci/devices").filter(is_rdma));
    }
    let mut names: Vec<_> =
        cards.iter().map(|card| card.file_name().to_string_lossy().into_owned()).collect();
    names.sort();
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_card_is_named_with_or_without_its_driver() {
        let sysfs = tempfile::tempdir().unwrap();
        let add = |folder: &str, class: &str| {
            fs::create_dir_all(sysfs.path().join(folder)).unwrap();
            fs::write(sysfs.path().join(folder).join("class"), class).unwrap();
        };
        let warnings = |env: Env| {
            let mut report = Report::default();
            warn_of_unused(sysfs.path(), &env, &["verbs: no provider".into()], &mut report);
            report.findings().iter().map(ToString::to_string).collect::<String>()
        };
        add("bus/pci/devices/0000:01:00.0", "0x020000\n");
        assert_eq!(warnings(Env::default()), "");
        add("bus/pci/devices/0000:02:00.0", "0x020700\n");
        assert!(
            warnings(Env::default()).contains("(0000:02:00.0) but uses TCP. verbs: no provider")
        );
        add("class/infiniband/mlx5_0", "");
        assert!(warnings(Env::default()).contains("(mlx5_0) but uses TCP"));
        for off in ["1", "true"] {
            assert_eq!(warnings(Env::default().with("NCCL_IB_DISABLE", off)), "");
        }
    }
}
