//! A RoCE port of the software NIC behind each interface of a host. Its packets do not cross the
//! kernel's network, so each fault of that network has a counterpart in the card's files.

use crate::network::{Fault, Nic, Way};
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use weft_testing::nic::Host;

/// Gbit/s, as low as that of the interfaces.
const RATE: &str = "0.06";

pub struct Cards(pub Host);

/// A change to a card, as shell scripts.
pub struct Change {
    pub begin: String,
    pub end: String,
    /// The file that the card makes once the change has cost it a packet.
    pub evidence: Option<PathBuf>,
}

fn gid(nic: &Nic) -> String {
    format!("::ffff:{}", nic.ip())
}

impl Cards {
    pub fn new(nics: &[Nic], fabric: &Path) -> Self {
        let add = |host: Host, nic: &Nic| {
            let port = format!("{}/ports/1", nic.name);
            host.roce(&nic.name, 0, &[&gid(nic)])
                .file(&format!("{port}/gid_attrs/ndevs/1"), &nic.name)
                .file(&format!("{port}/true_rate"), RATE)
        };
        let mut host = nics.iter().fold(Host::bare().gpu(), add);
        host.fabric = fabric.into();
        // GPU memory is striped only over ports that are known to be equally near.
        for (function, nic) in nics.iter().enumerate() {
            let folder = host.folder.join(format!("pci0000:f0/0000:f0:00.0/0000:f1:00.{function}"));
            fs::create_dir_all(&folder).unwrap();
            symlink(folder, host.path(&format!("{}/device", nic.name))).unwrap();
        }
        Self(host)
    }

    fn port(&self, nic: &Nic) -> PathBuf {
        self.0.path(&format!("{}/ports/1", nic.name))
    }

    fn set(&self, nic: &Nic, files: &[(&str, &str, &str)]) -> Change {
        // A running card must not find the file empty.
        let draft = self.0.folder.join("draft").display().to_string();
        let write = |(file, text): (&str, &str)| {
            let file = self.port(nic).join(file);
            format!("echo '{text}' >'{draft}'; mv '{draft}' '{}'\n", file.display())
        };
        Change {
            begin: files.iter().map(|&(file, during, _)| write((file, during))).collect(),
            end: files.iter().map(|&(file, _, after)| write((file, after))).collect(),
            evidence: None,
        }
    }

    /// Takes the rate from the words of `tc`.
    pub fn shape(&self, nic: &Nic, queue: &str) -> Change {
        let rate = queue.split(' ').find_map(|word| word.strip_suffix("mbit")).unwrap();
        self.set(nic, &[("true_rate", &format!("{rate}e-3"), RATE)])
    }

    /// `None` if the fault concerns only TCP.
    pub fn suffer(&self, nic: &Nic, fault: Fault) -> Option<Change> {
        let word = |way| match way {
            Way::In => "in",
            Way::Out => "out",
        };
        let drop = |rule: String| {
            let evidence = self.port(nic).join("dropped");
            let _ = fs::remove_file(&evidence);
            Change { evidence: Some(evidence), ..self.set(nic, &[("drop", &rule, "")]) }
        };
        Some(match fault {
            Fault::Resets
            | Fault::ChangedPayload
            | Fault::EveryPayloadChanged
            | Fault::EveryPacketChanged(_)
            | Fault::ChangedByteOfShortPackets(_)
            | Fault::RefusedCalls
            | Fault::RandomLoss(_)
            | Fault::ShortMtu => {
                return None;
            }
            Fault::SlowPort => self.set(nic, &[("true_rate", "0.3e-3", RATE)]),
            Fault::DataFlow(way) => drop(format!("{} long", word(way))),
            Fault::DataFlowBothWays => drop("in out long".into()),
            Fault::NoteFlow(way) => drop(format!("{} short", word(way))),
            Fault::Loss(way) => drop(format!("{} all", word(way))),
            Fault::Firewall(_) => drop("in all".into()),
            Fault::CablePulled | Fault::NicDown => {
                self.set(nic, &[("state", "1: DOWN", "4: ACTIVE")])
            }
            Fault::AddressLost => {
                let gid = &gid(nic);
                let gone = [("gids/0", "::", &**gid), ("gids/1", "::", gid)];
                self.set(nic, &[gone[0], gone[1], ("drop", "in out all", "")])
            }
            Fault::NicDeleted => {
                let file = self.0.path(&format!("{}/removed", nic.name)).display().to_string();
                Change {
                    begin: format!("echo 1 >'{file}'"),
                    end: format!("rm '{file}'"),
                    evidence: None,
                }
            }
        })
    }
}
