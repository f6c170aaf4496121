//! The files of `described/`. Each line is one PCI function:
//!
//! ```text
//! NUMA-NODE  HOST-BRIDGE/BRIDGE/.../FUNCTION  MODEL  KEY=VALUE...
//! ```
//!
//! Bridges and functions take their domain from the host bridge. `vmbus/` before it stands for
//! Hyper-V's directories.
//!
//! | Key | Meaning |
//! |---|---|
//! | `name` | The device's name. A NIC without one is on the bus, and out of this job's reach |
//! | `gbit`, `guid` | Its rate, and its system image GUID in hexadecimal |
//! | `ip` | Its address on RoCE. Without one, a verbs port is on InfiniBand |
//! | `physfn` | The physical function of a virtual one |
//! | `dma` | The bus id of its card's Data Direct function |
//! | `root` | The PCI vendor of its root port |
//! | `switch` | The number of its switch in the host's topology file |

use std::collections::BTreeMap;
use std::fmt::Write;
use std::fs;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Gpu,
    DataDirect,
    Verbs,
    Efa,
    Slingshot,
}

pub struct Function {
    pub numa_node: u32,
    /// Its directory under `/sys/devices`.
    pub path: String,
    pub bus_id: String,
    pub kind: Kind,
    pub vendor: &'static str,
    pub device: &'static str,
    keys: BTreeMap<String, String>,
}

impl Function {
    fn parse(line: &str) -> Self {
        let words: Vec<_> = line.split_whitespace().collect();
        let [numa_node, path, model, keys @ ..] = &words[..] else { panic!("too short: {line}") };
        let (kind, vendor, device) = match *model {
            // Nothing looks at a GPU's model.
            "gpu" => (Kind::Gpu, "0x10de", "0x2330"),
            "connectx-7" => (Kind::Verbs, "0x15b3", "0x1021"),
            "connectx-8" => (Kind::Verbs, "0x15b3", "0x1023"),
            "data-direct" => (Kind::DataDirect, "0x15b3", "0x2100"),
            "connectx-vf" => (Kind::Verbs, "0x15b3", "0x101e"),
            "bluefield-3" => (Kind::Verbs, "0x15b3", "0xa2dc"),
            "efa0" => (Kind::Efa, "0x1d0f", "0xefa0"),
            "efa1" => (Kind::Efa, "0x1d0f", "0xefa1"),
            "cassini" => (Kind::Slingshot, "0x17db", "0x0501"),
            _ => panic!("unknown model: {line}"),
        };
        let path = full_path(path);
        let pair = |word: &&str| {
            let (key, value) = word.split_once('=').unwrap_or_else(|| panic!("no value: {line}"));
            (key.into(), value.into())
        };
        Self {
            numa_node: numa_node.parse().unwrap(),
            bus_id: path.rsplit('/').next().unwrap().into(),
            path,
            kind,
            vendor,
            device,
            keys: keys.iter().map(pair).collect(),
        }
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.keys.get(key).map(String::as_str)
    }

    pub fn require(&self, key: &str) -> &str {
        self.get(key).unwrap_or_else(|| panic!("{} has no {key}", self.bus_id))
    }

    pub fn domain(&self) -> &str {
        &self.bus_id[..4]
    }

    pub fn class(&self) -> &'static str {
        match self.kind {
            Kind::Gpu => "0x030200",
            Kind::DataDirect => "0x080100",
            Kind::Verbs if self.get("ip").is_none() => "0x020700",
            _ => "0x020000",
        }
    }
}

fn full_path(short: &str) -> String {
    let (above, rest) = short.split_once("pci").expect("a path has a host bridge");
    let (domain, mut parts) = (&rest[..4], rest.split('/'));
    let vmbus = format!(
        "LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/VMBUS:00/47505500-{domain}-0000-0000-000000000000/"
    );
    let host_bridge = format!("{}pci{}", above.replace("vmbus/", &vmbus), parts.next().unwrap());
    parts.fold(host_bridge, |path, part| format!("{path}/{domain}:{part}"))
}

pub fn read(name: &str) -> Vec<Function> {
    let path = weft_testing::root().join(format!("tests/hosts/described/{name}.txt"));
    let text = fs::read_to_string(path).unwrap();
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(Function::parse).collect()
}

/// NCCL's topology file for the functions that have a `switch`.
pub fn topology_file(functions: &[Function]) -> String {
    let mut nodes = BTreeMap::<u32, BTreeMap<&str, Vec<&Function>>>::new();
    for function in functions {
        if let Some(switch) = function.get("switch") {
            nodes.entry(function.numa_node).or_default().entry(switch).or_default().push(function);
        }
    }
    let mut xml = String::from("<system version=\"1\">\n");
    for (node, switches) in nodes {
        writeln!(xml, "<cpu numaid=\"{node}\">").unwrap();
        for (switch, functions) in switches {
            writeln!(xml, "<pci busid=\"ffff:ff:0{switch}.0\" class=\"0x060400\">").unwrap();
            for it in functions {
                writeln!(xml, "<pci busid=\"{}\" class=\"{}\"/>", it.bus_id, it.class()).unwrap();
            }
            xml += "</pci>\n";
        }
        xml += "</cpu>\n";
    }
    xml + "</system>\n"
}
