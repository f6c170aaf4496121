//! The 128 bytes that NCCL carries from a listener to its one caller.

use super::greeting::Door;
use super::{Secret, check_preface, write_preface};
use weft_core::transport::Handle;
use weft_core::wire::{Reader, Writer};
use weft_core::{Result, error};

const NAME_BYTES: usize = 12;

/// What a handle says.
#[derive(Debug, PartialEq)]
pub struct Invitation {
    pub token: Secret,
    /// The chosen device's door, then as many others as fit.
    pub doors: Vec<Door>,
}

fn padded(name: &str) -> [u8; NAME_BYTES] {
    std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0))
}

impl Invitation {
    pub fn encode(&self, fabric: &str) -> Handle {
        let mut handle = [0; _];
        let mut writer = Writer::new(&mut handle);
        write_preface(&mut writer);
        writer.put(padded(fabric)).put(self.token);
        Door::write_those_that_fit(&self.doors, &mut writer);
        handle
    }

    pub fn decode(handle: &Handle, fabric: &str) -> Result<Self> {
        let mut reader = Reader::new(handle);
        check_preface(&mut reader)?;
        let theirs = reader.get::<[u8; NAME_BYTES]>()?;
        if theirs != padded(fabric) {
            let theirs = theirs.split(|&byte| byte == 0).next().unwrap_or_default().escape_ascii();
            return Err(error!(
                Usage,
                "this host chose the transport {fabric} and the peer chose {theirs}; set the same \
                 WEFT_TRANSPORT on every host, and run `weft doctor` on both to see why they differ"
            ));
        }
        Ok(Self { token: reader.get()?, doors: Door::read_list(&mut reader)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use weft_core::fabric::Address;

    fn invitation(address_len: usize, doors: usize) -> Invitation {
        let address = Address::new(&vec![7; address_len]).unwrap();
        Invitation { token: 42, doors: vec![Door { address, near: true, plane: None }; doors] }
    }

    #[test]
    fn keeps_the_doors_that_fit() {
        for (address_len, kept) in [(Address::MAX_LEN, 1), (27, 3), (1, 8)] {
            let handle = invitation(address_len, 8).encode("a-rather-long-name");
            let decoded = Invitation::decode(&handle, "a-rather-long-name").unwrap();
            assert_eq!(decoded, invitation(address_len, kept));
        }
    }

    #[test]
    fn a_plane_fits_beside_the_longest_address() {
        let mut invitation = invitation(Address::MAX_LEN, 1);
        (invitation.doors[0].near, invitation.doors[0].plane) = (false, Some(300));
        assert_eq!(Invitation::decode(&invitation.encode("verbs"), "verbs").unwrap(), invitation);
    }

    #[test]
    fn an_address_that_is_too_long_is_the_peers_fault() {
        let mut handle = invitation(Address::MAX_LEN, 1).encode("tcp");
        let len_at = handle.iter().position(|&byte| usize::from(byte) == Address::MAX_LEN).unwrap();
        handle[len_at] += 1;
        let error = Invitation::decode(&handle, "tcp").unwrap_err();
        assert_eq!(error.kind(), weft_core::ErrorKind::Remote, "{error}");
    }

    #[test]
    fn a_mismatch_names_both_sides() {
        let mut handle = invitation(4, 1).encode("verbs");
        let refusal = |handle| Invitation::decode(&handle, "tcp").unwrap_err().to_string();
        assert!(refusal(handle).contains("transport tcp and the peer chose verbs;"));
        handle[4] = 9;
        assert!(refusal(handle).contains("wire version 9 and this host version 2"));
        assert!(refusal([2; 128]).contains("does not use this plugin"));
    }
}
