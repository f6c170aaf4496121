//! What two ends tell each other before any RDMA: a listener's address, an offer and its answer.

use crate::ece::Ece;
use crate::gid::{Gid, GidType};
use crate::settings::MAX_LANES;
use crate::sys::{IBV_MTU_256, IBV_MTU_4096};
use std::fmt;
use weft_core::fabric::{Address, NOTE_BYTES, Target};
use weft_core::wire::{Reader, Writer};
use weft_core::{Result, error};

/// Starts each of the three. It also stands for the depths of the queues, which both ends assume.
const VERSION: u8 = 3;
const OFFER: u8 = 1;
const REFUSAL: u8 = 2;

fn check_version(reader: &mut Reader<'_>) -> Result<()> {
    match reader.get()? {
        VERSION => Ok(()),
        theirs => Err(error!(
            Remote,
            "the peer's verbs transport has wire version {theirs} and this host's version \
             {VERSION}; install the same release on both"
        )),
    }
}

fn write_gid(gid: Gid, writer: &mut Writer<'_>) {
    writer.put(gid.kind as u8).put(gid.address.octets());
}

fn read_gid(reader: &mut Reader<'_>) -> Result<Gid> {
    let kind = GidType::ALL.get(usize::from(reader.get::<u8>()?));
    let kind = *kind.ok_or_else(|| error!(Remote, "the peer has an unknown kind of port"))?;
    Ok(Gid { kind, address: reader.get::<[u8; 16]>()?.into() })
}

/// A listening port.
#[derive(Debug, PartialEq)]
pub struct ListenerAddress {
    pub gid: Gid,
    /// Where its out-of-band channel listens, the best first. Never empty.
    pub oob: Vec<Address>,
}

impl ListenerAddress {
    pub fn encode(&self) -> Result<Address> {
        let mut bytes = [0; Address::MAX_LEN];
        let mut writer = Writer::new(&mut bytes);
        write_gid(self.gid, writer.put(VERSION));
        self.oob.iter().for_each(|side| _ = writer.counted(side.bytes()));
        Address::new(writer.written())
    }

    pub fn decode(address: &Address) -> Result<Self> {
        let reader = &mut Reader::new(address.bytes());
        check_version(reader)?;
        let (gid, mut oob) = (read_gid(reader)?, Vec::new());
        while oob.is_empty() || !reader.rest().is_empty() {
            oob.push(Address::new(reader.counted()?)?);
        }
        Ok(Self { gid, oob })
    }
}

/// What the other end needs to send to a port.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PortAddress {
    pub gid: Gid,
    pub lid: u16,
    /// An `ibv_mtu`.
    pub mtu: u8,
    pub needs_global_header: bool,
}

impl fmt::Display for PortAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.gid.kind {
            GidType::InfiniBand => write!(f, "{} with LID {}", self.gid, self.lid),
            _ => self.gid.fmt(f),
        }
    }
}

/// How the network should treat a link. The end that dials decides.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ServiceClass {
    pub level: u8,
    pub data_class: u8,
    pub control_class: u8,
}

/// One end of a link, described for the other.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub port_address: PortAddress,
    pub service: ServiceClass,
    /// The sequence number of each queue pair's first packet.
    pub first_packet: u32,
    /// For all of its queue pairs, which are of one kind and on one port.
    pub ece: Option<Ece>,
    /// Where the other end writes its grants.
    pub grants: Target,
    pub control: u32,
    pub lanes: Vec<u32>,
}

impl Offer {
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = [0; NOTE_BYTES];
        let (mut writer, Self { port_address, service, .. }) = (Writer::new(&mut bytes), self);
        write_gid(port_address.gid, writer.put(VERSION).put(OFFER));
        writer
            .put(port_address.lid)
            .put(port_address.mtu)
            .put(u8::from(port_address.needs_global_header));
        writer.put([service.level, service.data_class, service.control_class]);
        writer.put(self.first_packet).put(self.grants.address).put(self.grants.key);
        let ece = self.ece.unwrap_or_default();
        writer.put(ece.vendor).put(ece.options);
        writer.put(self.control).put(self.lanes.len() as u8);
        self.lanes.iter().for_each(|&lane| _ = writer.put(lane));
        writer.written().into()
    }

    /// Fails with the peer's reason if `note` is a [`refusal`].
    pub fn decode(note: &[u8]) -> Result<Self> {
        let reader = &mut Reader::new(note);
        check_version(reader)?;
        if reader.get::<u8>()? != OFFER {
            let reason = String::from_utf8_lossy(reader.rest()).replace(char::is_control, " ");
            return Err(error!(Remote, "the peer could not open its end: {reason}"));
        }
        let (gid, lid, mtu) = (read_gid(reader)?, reader.get()?, reader.get()?);
        let port_address =
            PortAddress { gid, lid, mtu, needs_global_header: reader.get::<u8>()? != 0 };
        let [level, data_class, control_class] = reader.get()?;
        let first_packet = reader.get()?;
        let grants = Target { address: reader.get()?, key: reader.get()? };
        let ece = Ece::new(reader.get()?, reader.get()?);
        let (control, lanes) = (reader.get()?, usize::from(reader.get::<u8>()?));
        if !(1..=MAX_LANES).contains(&lanes) || !(IBV_MTU_256..=IBV_MTU_4096).contains(&mtu.into())
        {
            return Err(error!(Remote, "the peer offered {lanes} queue pairs and MTU code {mtu}"));
        }
        let lanes = (0..lanes).map(|_| reader.get()).collect::<Result<_>>()?;
        let service = ServiceClass { level, data_class, control_class };
        Ok(Self { port_address, service, first_packet, ece, grants, control, lanes })
    }
}

/// Answers an offer with why no link came of it.
pub fn refusal(reason: &str) -> Vec<u8> {
    [VERSION, REFUSAL].into_iter().chain(reason.bytes()).take(NOTE_BYTES).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn offer(lanes: usize) -> Offer {
        let gid = Gid { address: "fd00::7".parse().unwrap(), kind: GidType::RoceV2 };
        Offer {
            port_address: PortAddress { gid, lid: 3, mtu: 5, needs_global_header: true },
            service: ServiceClass { level: 1, data_class: 106, control_class: 192 },
            first_packet: 77,
            ece: Ece::new(0x15b3, 0x3000_0002),
            grants: Target { address: 1 << 40, key: 9 },
            control: 17,
            lanes: (18..).take(lanes).collect(),
        }
    }

    #[test]
    fn an_offer_arrives_whole_or_not_at_all() {
        let note = offer(MAX_LANES).encode();
        assert_eq!(Offer::decode(&note).unwrap(), offer(MAX_LANES));
        assert!((0..note.len()).all(|len| Offer::decode(&note[..len]).is_err()));
        assert!([0, MAX_LANES + 1].iter().all(|&n| Offer::decode(&offer(n).encode()).is_err()));
    }

    #[test]
    fn a_refusal_and_another_version_are_explained() {
        let reason = |note: &[u8]| Offer::decode(note).unwrap_err().to_string();
        assert!(reason(&refusal("no\nmemory")).ends_with("its end: no memory"));
        assert!(reason(&[9]).contains("wire version 9 and this host's version 3"));
    }

    #[test]
    fn a_listener_address_has_room_for_two_ipv6_oob_addresses() {
        let oob = vec![Address::new(&[5; 18]).unwrap(); 2];
        let listener = ListenerAddress { gid: offer(1).port_address.gid, oob };
        assert_eq!(ListenerAddress::decode(&listener.encode().unwrap()).unwrap(), listener);
    }
}
