//! The 128 bytes that NCCL carries from a listener to its one caller.

use super::handshake::ListenAddress;
use super::preface;
use crate::ids::Token;
use weft_core::transport::Handle;
use weft_core::wire::{Reader, Writer};
use weft_core::{Result, error};

const NAME_BYTES: usize = 12;

/// What a handle says.
#[derive(Debug, PartialEq)]
pub struct HandleInfo {
    pub token: Token,
    /// The chosen device's address, then as many others as fit.
    pub addresses: Vec<ListenAddress>,
}

fn padded(name: &str) -> [u8; NAME_BYTES] {
    std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0))
}

impl HandleInfo {
    pub fn encode(&self, fabric: &str) -> Handle {
        let mut handle = [0; _];
        let mut writer = Writer::new(&mut handle);
        preface::write(&mut writer);
        writer.put(padded(fabric)).put(self.token);
        ListenAddress::write_those_that_fit(&self.addresses, &mut writer);
        handle
    }

    pub fn decode(handle: &Handle, fabric: &str) -> Result<Self> {
        let mut reader = Reader::new(handle);
        preface::check(&mut reader)?;
        let theirs = reader.get::<[u8; NAME_BYTES]>()?;
        if theirs != padded(fabric) {
            let theirs = theirs.split(|&byte| byte == 0).next().unwrap_or_default().escape_ascii();
            return Err(error!(
                Usage,
                "this host chose the transport {fabric} and the peer chose {theirs}; set the same \
                 WEFT_TRANSPORT on every host, and run `weft doctor` on both to see why they differ"
            ));
        }
        Ok(Self { token: reader.get()?, addresses: ListenAddress::read_list(&mut reader)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use weft_core::fabric::Address;

    fn info(address_len: usize, addresses: usize) -> HandleInfo {
        let address = Address::new(&vec![7; address_len]).unwrap();
        HandleInfo {
            token: Token::NONE,
            addresses: vec![ListenAddress { address, near: true, plane: None }; addresses],
        }
    }

    #[test]
    fn keeps_the_addresses_that_fit() {
        for (address_len, kept) in [(Address::MAX_LEN, 1), (27, 3), (1, 8)] {
            let handle = info(address_len, 8).encode("a-rather-long-name");
            let decoded = HandleInfo::decode(&handle, "a-rather-long-name").unwrap();
            assert_eq!(decoded, info(address_len, kept));
        }
    }

    #[test]
    fn a_plane_fits_beside_the_longest_address() {
        let mut info = info(Address::MAX_LEN, 1);
        (info.addresses[0].near, info.addresses[0].plane) = (false, Some(300));
        assert_eq!(HandleInfo::decode(&info.encode("verbs"), "verbs").unwrap(), info);
    }

    #[test]
    fn an_address_that_is_too_long_is_the_peers_fault() {
        let mut handle = info(Address::MAX_LEN, 1).encode("tcp");
        let len_at = handle.iter().position(|&byte| usize::from(byte) == Address::MAX_LEN).unwrap();
        handle[len_at] += 1;
        let error = HandleInfo::decode(&handle, "tcp").unwrap_err();
        assert_eq!(error.kind(), weft_core::ErrorKind::Remote, "{error}");
    }

    #[test]
    fn a_mismatch_names_both_sides() {
        let mut handle = info(4, 1).encode("verbs");
        let refusal = |handle| HandleInfo::decode(&handle, "tcp").unwrap_err().to_string();
        assert!(refusal(handle).contains("transport tcp and the peer chose verbs;"));
        handle[4] = 9;
        assert!(refusal(handle).contains("wire version 9 and this host version 3"));
        assert!(refusal([2; 128]).contains("does not use this plugin"));
    }
}
