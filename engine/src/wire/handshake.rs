//! The first note each way on a new link.

use super::fields::read_rail;
use super::preface;
use super::record::Generations;
use super::transport_name::TransportName;
use crate::ids::{Generation, MAX_FALLBACK_DEVICES, MAX_RAILS, PeerId, RailId, Token};
use weft_core::fabric::{Address, NOTE_BYTES};
use weft_core::wire::{Reader, Writer};
use weft_core::{Result, error};

/// The longest eager message that any two ends may agree on.
pub const MAX_EAGER: usize = 64 << 10;

/// One of the addresses at which an end listens.
#[derive(Clone, Debug, PartialEq)]
pub struct ListenAddress {
    pub address: Address,
    pub transport: TransportName,
    /// It shares the load with the others of its transport. Otherwise it is a spare.
    pub near: bool,
    /// Its device's [`plane_id`](weft_core::Device::plane_id).
    pub plane: Option<u16>,
}

impl ListenAddress {
    const IS_NEAR: u8 = 1;
    /// The plane follows the flags. A handle has no room to spare for those that have none.
    const HAS_PLANE: u8 = 2;
    /// The name of its transport follows, since it is not the one that the list implies.
    const HAS_TRANSPORT: u8 = 4;
    const MAX_LISTED: usize = MAX_RAILS + MAX_FALLBACK_DEVICES;

    pub(super) fn write_those_that_fit(
        addresses: &[Self],
        implied: TransportName,
        writer: &mut Writer<'_>,
    ) {
        let mut room = writer.room() - 1;
        let fits =
            |entry: &&Self| room.checked_sub(entry.len(implied)).map(|left| room = left).is_some();
        let listed: Vec<_> = addresses.iter().filter(fits).take(Self::MAX_LISTED).collect();
        writer.put(listed.len() as u8);
        listed.into_iter().for_each(|entry| entry.write(implied, writer));
    }

    fn len(&self, implied: TransportName) -> usize {
        let name = if self.transport == implied { 0 } else { 1 + self.transport.bytes().len() };
        2 + self.plane.map_or(0, |_| size_of::<u16>()) + name + self.address.bytes().len()
    }

    fn write(&self, implied: TransportName, writer: &mut Writer<'_>) {
        let flag = |flag, is_set| if is_set { flag } else { 0 };
        writer.put(
            flag(Self::IS_NEAR, self.near)
                | flag(Self::HAS_PLANE, self.plane.is_some())
                | flag(Self::HAS_TRANSPORT, self.transport != implied),
        );
        if let Some(plane) = self.plane {
            writer.put(plane);
        }
        if self.transport != implied {
            writer.counted(self.transport.bytes());
        }
        writer.counted(self.address.bytes());
    }

    pub(super) fn read_list(implied: TransportName, reader: &mut Reader<'_>) -> Result<Vec<Self>> {
        let count = usize::from(reader.get::<u8>()?);
        if !(1..=Self::MAX_LISTED).contains(&count) {
            return Err(error!(Remote, "the peer listed {count} addresses"));
        }
        let entry = |_| {
            let flags = reader.get::<u8>()?;
            let plane = (flags & Self::HAS_PLANE != 0).then(|| reader.get()).transpose()?;
            let is_named = flags & Self::HAS_TRANSPORT != 0;
            let transport = if is_named { TransportName::new(reader.counted()?) } else { implied };
            let address = Address::new(reader.counted()?)
                .map_err(|cause| error!(Remote, "the peer's list is damaged: {cause}"))?;
            Ok(Self { address, transport, near: flags & Self::IS_NEAR != 0, plane })
        };
        (0..count).map(entry).collect()
    }
}

/// The optional parts of the protocol. Two peers use those that both name, and ignore bits that
/// they do not know.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features(u64);

impl Features {
    /// This version has no optional part.
    pub const SUPPORTED: Self = Self(0);
}

/// What each end tells the other about itself.
#[derive(Clone, Debug, PartialEq)]
pub struct PeerInfo {
    pub features: Features,
    /// The host's name and the process id, for messages.
    pub name: String,
    /// Flows use the lower of the two ends' limits.
    pub eager_limit: usize,
    /// It is near its descriptor limit, and wants one link at a time.
    pub is_short_of_descriptors: bool,
    pub addresses: Vec<ListenAddress>,
}

impl PeerInfo {
    fn write(&self, writer: &mut Writer<'_>) {
        writer.put(self.features.0).counted(self.name.as_bytes()).put(self.eager_limit as u32);
        writer.put(u8::from(self.is_short_of_descriptors));
        ListenAddress::write_those_that_fit(&self.addresses, TransportName::default(), writer);
    }

    fn read(reader: &mut Reader<'_>) -> Result<Self> {
        Ok(Self {
            features: Features(reader.get()?),
            name: read_name(reader)?,
            eager_limit: (reader.get::<u32>()? as usize).min(MAX_EAGER),
            is_short_of_descriptors: reader.get::<u8>()? != 0,
            addresses: ListenAddress::read_list(TransportName::default(), reader)?,
        })
    }
}

/// A process's name ends up in logs and on terminals.
fn read_name(reader: &mut Reader<'_>) -> Result<String> {
    let printable = |&byte: &u8| if byte.is_ascii_graphic() { byte as char } else { '?' };
    Ok(reader.counted()?.iter().map(printable).collect())
}

/// A sender opens a peer, or adds a link to one.
#[derive(Clone, Debug, PartialEq)]
pub struct Hello {
    /// That of the peer's first connection, until the receiver has answered once. Only a hello
    /// with a token can open a peer.
    pub token: Token,
    pub peer: PeerId,
    pub rail: RailId,
    pub generation: Generation,
    pub sender: PeerInfo,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Handshake {
    Hello(Hello),
    /// A receiver with no link left asks whether the sender still exists.
    Probe {
        peer: PeerId,
        generations: Generations,
    },
    /// The link belongs to the peer. If it has `opened` the peer, it is in use at once.
    Welcome {
        opened: bool,
        info: PeerInfo,
    },
    /// No such endpoints or peer live in the process of this `name`.
    Unknown {
        name: String,
    },
}

impl Handshake {
    pub fn encode(&self) -> Vec<u8> {
        let mut note = [0; NOTE_BYTES];
        let mut writer = Writer::new(&mut note);
        preface::write(&mut writer);
        match self {
            Self::Hello(hello) => {
                writer.put(1u8).put(hello.token).put(hello.peer);
                writer.put(hello.rail.index() as u8).put(hello.generation);
                hello.sender.write(&mut writer);
            }
            Self::Probe { peer, generations } => _ = writer.put(2u8).put(*peer).put(*generations),
            Self::Welcome { opened, info } => info.write(writer.put(3u8).put(u8::from(*opened))),
            Self::Unknown { name } => _ = writer.put(4u8).counted(name.as_bytes()),
        }
        writer.written().to_vec()
    }

    /// Ignores what follows the fields that it knows, which is where a feature adds its own.
    pub fn decode(note: &[u8]) -> Result<Self> {
        let reader = &mut Reader::new(note);
        preface::check(reader)?;
        Ok(match reader.get::<u8>()? {
            1 => Self::Hello(Hello {
                token: reader.get()?,
                peer: reader.get()?,
                rail: read_rail(reader)?,
                generation: reader.get()?,
                sender: PeerInfo::read(reader)?,
            }),
            2 => Self::Probe { peer: reader.get()?, generations: reader.get()? },
            3 => Self::Welcome { opened: reader.get::<u8>()? != 0, info: PeerInfo::read(reader)? },
            4 => Self::Unknown { name: read_name(reader)? },
            kind => return Err(error!(Remote, "the peer sent a handshake of unknown kind {kind}")),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_release_may_add_features_and_fields() {
        let address = Address::new(&[1]).unwrap();
        let info = PeerInfo {
            features: Features(u64::MAX),
            name: "later".into(),
            eager_limit: 0,
            is_short_of_descriptors: false,
            addresses: vec![ListenAddress {
                address,
                transport: TransportName::new("tcp"),
                near: true,
                plane: None,
            }],
        };
        let welcome = Handshake::Welcome { opened: true, info };
        let longer = [welcome.encode(), vec![7; 20]].concat();
        assert_eq!(Handshake::decode(&longer).unwrap(), welcome);
    }
}
