//! An entry point for `fuzz/`. It panics if the server or a parser misbehaves.

use super::control::{Connection, Message};
use super::server::RendezvousServer;
use crate::call::Label;
use socket2::{Domain, Socket, Type};
use std::net::{Ipv4Addr, TcpListener};
use std::sync::LazyLock;
use std::time::Duration;
use weft_core::CloseOnFork;
use weft_encryption::Key;

const RANKS: usize = 3;
const CALLERS: usize = 4;

/// A server needs one, although its callers here come by other means.
static LISTENER: LazyLock<TcpListener> =
    LazyLock::new(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());

fn pair() -> (Socket, Socket) {
    Socket::pair(Domain::UNIX, Type::STREAM.nonblocking(), None).unwrap()
}

/// Has the server of job 0 read `writes`: each names a caller, says whether its bytes get a true
/// length before them, and hangs up if there are none. The bytes are read as a label too.
///
/// A server with a key must then have told rank 0 nothing, since no caller has that key.
pub fn rendezvous(has_key: bool, writes: &[(u8, bool, &[u8])]) {
    let key = has_key.then(|| Key::from_bytes([7; 32]));
    let connection = |socket: Socket| Connection::open(|| Ok(socket)).unwrap();
    let (own, server_end) = pair();
    let (mut own, listener) =
        (connection(own), CloseOnFork::open(|| LISTENER.try_clone()).unwrap());
    let mut server =
        RendezvousServer::new(0, key, RANKS, listener, connection(server_end), Duration::ZERO);
    let (ranks, handles) = (RANKS as u32, vec![[0; _]; RANKS]);
    own.send(&Message::Join { job: 0, rank: 0, ranks, transport: String::new(), handles });
    let mut callers = [const { None }; CALLERS];
    for &(caller, framed, bytes) in writes {
        bytes.first_chunk().inspect(|&&label| assert!(!Label(label).to_string().is_empty()));
        let (caller, mut new_connection) = (&mut callers[usize::from(caller) % CALLERS], None);
        let socket = caller.get_or_insert_with(|| {
            let (near, far) = pair();
            new_connection = Some(connection(far));
            near
        });
        // Zeros complete the handles of a join, which a fuzzer would be slow to spell out.
        let mut body = bytes.to_vec();
        if framed && bytes.first() == Some(&1) {
            body.resize(body.len().max(17 + RANKS * 128), 0);
        }
        let len = (body.len() as u32).to_le_bytes();
        // The server may have hung up.
        let _ = socket.send_with_flags(
            &[if framed { &len[..] } else { &[] }, &body].concat(),
            libc::MSG_NOSIGNAL,
        );
        caller.take_if(|_| bytes.is_empty());
        server.poll_once(new_connection);
        while let Some(message) = own.receive().ok().expect("rank 0 can read the server") {
            assert!(!has_key, "a stranger was heard");
            if let Message::Welcome(handles) = message {
                assert_eq!(handles.len(), RANKS);
            }
        }
    }
}
