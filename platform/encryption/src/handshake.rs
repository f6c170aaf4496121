//! The two messages that turn a shared key into a [`Session`].

use crate::{Key, Refusal, Session};
use snow::{
    Builder, HandshakeState,
    resolvers::{DefaultResolver, FallbackResolver, RingResolver},
};
use weft_core::{Error, Result, error};

const PROTOCOL: &str = "Noise_NNpsk0_25519_AESGCM_SHA256";

/// The length of each handshake message: an ephemeral public key and a tag.
pub const HANDSHAKE_BYTES: usize = 48;

type Message = [u8; HANDSHAKE_BYTES];

/// The calling end of a handshake, which waits for the answer.
pub struct Initiator(Box<HandshakeState>);

impl Initiator {
    /// Makes the first message. The handshake succeeds only if the listener gives the same
    /// `prologue`, which should hold all that the two have said in the clear.
    pub fn start(key: &Key, prologue: &[u8]) -> Result<(Self, Message)> {
        let mut state =
            builder(key, prologue).and_then(Builder::build_initiator).map_err(failed)?;
        let message = write(&mut state)?;
        Ok((Self(Box::new(state)), message))
    }

    /// Checks the answer, which proves that the listener holds the key now.
    pub fn finish(mut self, answer: &Message) -> Result<Session> {
        if self.0.read_message(answer, &mut []).is_err() {
            return Err(error!(
                Remote,
                "the answer to the handshake is not authentic: the peer does not hold the key in \
                 WEFT_KEY_FILE, or the path changed it"
            ));
        }
        self.0.into_transport_mode().map(Session::new).map_err(failed)
    }
}

/// Checks a caller's first message and makes the answer. A message made with another key or
/// prologue is an error of kind `Remote`, to be answered with [`Refusal::OtherKey`].
///
/// Anyone who saw a first message can send it again. Such a caller can neither read nor write
/// the session, so take only its first [`plaintext`](Session::plaintext) as proof of the key.
pub fn respond(key: &Key, prologue: &[u8], first: &Message) -> Result<(Session, Message)> {
    let mut state = builder(key, prologue).and_then(Builder::build_responder).map_err(failed)?;
    if state.read_message(first, &mut []).is_err() {
        return Err(error!(Remote, "{}", Refusal::OtherKey.for_listener()));
    }
    let answer = write(&mut state)?;
    Ok((Session::new(state.into_transport_mode().map_err(failed)?), answer))
}

fn builder<'a>(key: &'a Key, prologue: &'a [u8]) -> Result<Builder<'a>, snow::Error> {
    // Ring has all but X25519 in the form that snow needs.
    let resolver = FallbackResolver::new(Box::new(RingResolver), Box::new(DefaultResolver));
    Builder::with_resolver(PROTOCOL.parse()?, Box::new(resolver))
        .psk(0, key.bytes())?
        .prologue(prologue)
}

fn write(state: &mut HandshakeState) -> Result<Message> {
    let mut message = [0; HANDSHAKE_BYTES];
    state.write_message(&[], &mut message).map_err(failed)?;
    Ok(message)
}

fn failed(cause: snow::Error) -> Error {
    match cause {
        snow::Error::Rng => error!(System, "cannot read random bytes for a handshake"),
        _ => error!(Internal, "cannot make a handshake: {cause}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use snow::{params::CipherChoice, resolvers::CryptoResolver};

    fn key(byte: u8) -> Key {
        Key::from_secret(&[byte; 32]).unwrap()
    }

    #[test]
    fn only_ring_offers_the_cipher() {
        assert!(DefaultResolver.resolve_cipher(&CipherChoice::AESGCM).is_none());
        assert!(RingResolver.resolve_cipher(&CipherChoice::AESGCM).is_some());
    }

    #[test]
    fn another_key_or_prologue_is_refused() {
        let (_, first) = Initiator::start(&key(b'a'), b"one").unwrap();
        assert!(respond(&key(b'a'), b"one", &first).is_ok());
        assert!(respond(&key(b'b'), b"one", &first).is_err());
        assert!(respond(&key(b'a'), b"two", &first).is_err());
    }

    #[test]
    fn a_changed_message_is_refused_at_either_end() {
        let key = key(b'a');
        for place in [0, 31, 32, 47] {
            let (initiator, mut first) = Initiator::start(&key, b"").unwrap();
            let (_, mut answer) = respond(&key, b"", &first).unwrap();
            first[place] ^= 0x80;
            answer[place] ^= 0x80;
            assert!(respond(&key, b"", &first).is_err(), "{place}");
            assert!(initiator.finish(&answer).is_err(), "{place}");
        }
    }

    #[test]
    fn a_recorded_stream_cannot_be_played_again() {
        let key = key(b'a');
        let (initiator, first) = Initiator::start(&key, b"").unwrap();
        let (_, answer) = respond(&key, b"", &first).unwrap();
        let mut caller = initiator.finish(&answer).unwrap();
        caller.seal(b"once").unwrap();

        let (mut listener, _) = respond(&key, b"", &first).unwrap();
        let len = caller.unsent().len();
        listener.receive_room()[..len].copy_from_slice(caller.unsent());
        listener.handle_received(len);
        assert!(listener.plaintext().is_err());
        assert!(Initiator::start(&key, b"").unwrap().0.finish(&answer).is_err());
    }
}
