//! Where PCI functions are, as NCCL works it out from sysfs and its topology file.

use super::topology_file::{Position, TopologyFile};
use std::fs;
use std::path::{Path, PathBuf};
use weft_core::bus_id;

const NVIDIA: &str = "0x10de";
const NETWORK_CLASS: &str = "0x02";
const DISPLAY_CLASS: &str = "0x03";

/// A GPU, or one function of a NIC.
#[derive(Clone, Debug, Default)]
pub struct Function {
    /// The sysfs directory by which NCCL is to place it.
    pub path: PathBuf,
    /// The domain, bus and device number, which the ports and virtual functions of a card share.
    pub card: String,
    /// The card's vendor and device ids.
    pub model: String,
    pub position: Position,
    pub host_bridge: PathBuf,
    /// Its root port is NVIDIA's. Such a CPU, as Grace is, reaches its GPUs over NVLink-C2C.
    pub has_nvidia_root: bool,
}

/// How much of the tree two functions share. The greater is the nearer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Closeness {
    pub switches: usize,
    pub numa_node: bool,
    pub host_bridge: bool,
}

/// The GPUs and NICs of a host, whether or not this process may use them.
#[derive(Default)]
pub struct Bus {
    pub gpus: Vec<Function>,
    pub nics: Vec<Function>,
}

impl Bus {
    pub fn scan(file: &TopologyFile) -> Self {
        let mut bus = Self::default();
        for entry in fs::read_dir("/sys/bus/pci/devices").into_iter().flatten().flatten() {
            let link = entry.path();
            let class = attribute(&link, "class");
            let list = if class.starts_with(NETWORK_CLASS) {
                &mut bus.nics
            } else if class.starts_with(DISPLAY_CLASS) && attribute(&link, "vendor") == NVIDIA {
                &mut bus.gpus
            } else {
                continue;
            };
            list.extend(link.canonicalize().ok().and_then(|path| Function::at(&path, file)));
        }
        bus
    }
}

impl Function {
    /// The function whose resolved sysfs directory is `path`.
    ///
    /// NCCL's own transport reports a card's ports and virtual functions as its first function, so
    /// a topology file need list no other. Where that matters, the first stands for them here too.
    pub fn at(path: &Path, file: &TopologyFile) -> Option<Self> {
        let (own, id) = (Self::exactly_at(path, file)?, bus_id(path)?);
        if file.position(id).is_some() {
            return Some(own);
        }
        let (slot, bus) = (id.rsplit_once('.')?.0, id.rsplit_once(':')?.0);
        let first = [format!("{slot}.0"), format!("{bus}:00.0")]
            .into_iter()
            .filter(|id| file.position(id).is_some())
            .filter_map(|id| Self::exactly_at(&path.with_file_name(id), file))
            .find(|first| first.card == own.card && first.path.is_dir());
        Some(first.filter(|first| first.position != own.position).unwrap_or(own))
    }

    fn exactly_at(path: &Path, file: &TopologyFile) -> Option<Self> {
        // The function, then its bridges up to the root port. What lies above the host bridge is
        // not PCI, and may well be the same for every device, as Hyper-V's VMBus is.
        let chain: Vec<&str> = path.ancestors().map_while(bus_id).collect();
        let root_port = path.ancestors().nth(chain.len().checked_sub(1)?)?;
        let physical = path.join("physfn").canonicalize().unwrap_or_else(|_| path.into());
        Some(Self {
            path: path.into(),
            card: bus_id(&physical)?.rsplit_once('.')?.0.into(),
            model: [attribute(&physical, "vendor"), attribute(&physical, "device")].join(":"),
            position: position(&chain, attribute(path, "numa_node").parse().ok(), file),
            host_bridge: root_port.parent()?.into(),
            has_nvidia_root: chain.len() > 1 && attribute(root_port, "vendor") == NVIDIA,
        })
    }

    pub fn closeness(&self, other: &Self) -> Closeness {
        let (ours, theirs) = (&self.position, &other.position);
        let switches = ours.switches.iter().zip(&theirs.switches);
        let switches = switches.take_while(|(left, right)| left == right).count();
        // Below a switch the rest says nothing, or only what a hypervisor made up.
        let is_switched = switches > 0;
        Closeness {
            switches,
            numa_node: is_switched || ours.numa_node == theirs.numa_node,
            host_bridge: is_switched || self.host_bridge == other.host_bridge,
        }
    }

    pub fn shares_switch_with(&self, other: &Self) -> bool {
        self.closeness(other).switches > 0
    }
}

/// Climbs from the function until the file knows the rest. A switch is two bridges in sysfs, and
/// NCCL names it by the upper one.
fn position(chain: &[&str], numa_node: Option<u32>, file: &TopologyFile) -> Position {
    let mut position = Position { numa_node, switches: Vec::new() };
    let mut climbed = Vec::new();
    for &bus_id in chain.iter().step_by(2) {
        climbed.push(bus_id);
        if let Some(known) = file.position(bus_id) {
            position = known.clone();
            break;
        }
    }
    position.switches.extend(climbed.into_iter().skip(1).rev().map(String::from));
    position
}

fn attribute(function: &Path, name: &str) -> String {
    fs::read_to_string(function.join(name)).unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn switches(path: &str, file: &str) -> Vec<String> {
        let file = format!("<system><cpu>{file}</cpu></system>");
        let file = TopologyFile::parse(file.as_bytes()).unwrap();
        Function::at(&Path::new("/described").join(path), &file).unwrap().position.switches
    }

    const NESTED: &str =
        "pci0000:10/0000:10:01.0/0000:11:00.0/0000:12:00.0/0000:13:00.0/0000:14:00.0/0000:15:00.0";

    #[test]
    fn only_pairs_of_bridges_below_the_root_port_are_switches() {
        assert_eq!(switches(NESTED, ""), ["0000:11:00.0", "0000:13:00.0"]);
        for path in [
            "pci0000:10/0000:10:01.0/0000:11:00.0",
            "pci0000:10/0000:10:1b.0",
            "LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/VMBUS:00/guid/pci0101:00/0101:00:00.0",
        ] {
            assert!(switches(path, "").is_empty(), "{path}");
        }
    }

    #[test]
    fn the_file_replaces_what_lies_above_the_lowest_part_that_it_names() {
        let under_switch = |id| format!(r#"<pci busid="made-up"><pci busid="{id}"/></pci>"#);
        assert_eq!(switches(NESTED, &under_switch("0000:15:00.0")), ["made-up"]);
        assert_eq!(switches(NESTED, &under_switch("0000:13:00.0")), ["made-up", "0000:13:00.0"]);
    }
}
