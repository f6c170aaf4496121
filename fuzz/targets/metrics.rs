//! The snapshot that `weft top` and `weft metrics` read from another process.
#![no_main]

use weft_metrics::{Encoder, decode};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = decode(bytes);
    let page = [b"WEFTSTAT\x03\0\0\0", &(bytes.len() as u32).to_le_bytes()[..], &[0; 8], bytes];
    let Ok(Some(snapshot)) = decode(&page.concat()) else { return };
    assert!(snapshot.peers.is_sorted_by(|a, b| a.name < b.name));

    let mut encoder = Encoder::default();
    encoder.begin(snapshot.rank, &snapshot.transport);
    for peer in &snapshot.peers {
        let rails = peer.rails.iter().map(|(device, rail)| (device.as_str(), rail));
        encoder.peer(&peer.name, &[peer.send, peer.receive], rails);
    }
    let again = decode(encoder.finish()).unwrap().unwrap();
    // Repairing a name that is not UTF-8 can make it too long to store whole.
    let whole = |name: &String| name.len() <= u8::MAX.into();
    if snapshot.peers.iter().all(|p| whole(&p.name) && p.rails.iter().all(|rail| whole(&rail.0))) {
        assert_eq!(again.peers, snapshot.peers);
    }
});
