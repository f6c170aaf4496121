//! Finds the slot of a port's partition key table that its queue pairs use.

use crate::settings::Settings;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};
use weft_core::{Result, error};

/// The top bit of a key. Two limited members of a partition cannot talk to each other.
const FULL_MEMBER: u16 = 0x8000;

pub enum Partition {
    /// `NCCL_IB_PKEY`
    Index(u16),
    /// `NCCL_IB_PKEY_VALUE`. The subnet manager may move a key, so its slot is only a hint.
    Key { key: u16, table: PathBuf, slot: AtomicU16 },
}

impl Partition {
    /// `port` is the port's directory in sysfs.
    pub fn choose(port: &Path, settings: &Settings) -> Result<Self> {
        let Some(key) = settings.pkey_value.0.map(|key| key as u16) else {
            return Ok(Self::Index(settings.pkey_index.0.unwrap_or(0) as u16));
        };
        let table = port.join("pkeys");
        Ok(Self::Key { key, slot: find(&table, key)?.into(), table })
    }

    /// The index for a new queue pair.
    pub fn index(&self) -> Result<u16> {
        match self {
            Self::Index(index) => Ok(*index),
            Self::Key { key, table, slot } => {
                let hint = slot.load(Relaxed);
                if read(table, hint) == Some(key | FULL_MEMBER) {
                    return Ok(hint);
                }
                // The key was there at the start, so its loss is a fault of the path.
                let found = find(table, *key).map_err(|cause| error!(System, "{cause}"))?;
                slot.store(found, Relaxed);
                Ok(found)
            }
        }
    }
}

fn read(table: &Path, index: u16) -> Option<u16> {
    let text = fs::read_to_string(table.join(index.to_string())).ok()?;
    u16::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
}

/// As in NCCL, the membership bit of `wanted` does not count.
fn find(table: &Path, wanted: u16) -> Result<u16> {
    let slots = (0..=u16::MAX).map_while(|index| Some((index, read(table, index)?)));
    let filled: Vec<_> = slots.filter(|(_, key)| key & !FULL_MEMBER != 0).collect();
    let slot_of = |wanted| filled.iter().find(|(_, key)| *key == wanted).map(|(index, _)| *index);
    slot_of(wanted | FULL_MEMBER).or_else(|| slot_of(wanted & !FULL_MEMBER)).ok_or_else(|| {
        let keys: Vec<_> = filled.iter().map(|(_, key)| format!("{key:#06x}")).collect();
        error!(
            Usage,
            "NCCL_IB_PKEY_VALUE={wanted:#06x} is not among its partition keys [{}]; choose one of \
             them, or have the subnet manager add the port to that partition",
            keys.join(", ")
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use weft_core::{Env, ErrorKind};

    #[test]
    fn a_key_is_followed_when_the_subnet_manager_moves_it() {
        let port = tempfile::tempdir().unwrap();
        fs::create_dir(port.path().join("pkeys")).unwrap();
        let fill = |keys: [&str; 3]| {
            for (index, key) in keys.iter().enumerate() {
                fs::write(port.path().join(format!("pkeys/{index}")), key).unwrap();
            }
        };
        let settings = Settings::read(&Env::default().with("NCCL_IB_PKEY_VALUE", "0x600")).unwrap();
        fill(["0x7fff", "0x8600", "0x0000"]);
        let partition = Partition::choose(port.path(), &settings).unwrap();
        assert_eq!(partition.index().unwrap(), 1);
        fill(["0x7fff", "0x8601", "0x8600"]);
        assert_eq!(partition.index().unwrap(), 2);
        fill(["0x7fff", "0x8601", "0x0000"]);
        assert_eq!(partition.index().unwrap_err().kind(), ErrorKind::System);
    }
}
