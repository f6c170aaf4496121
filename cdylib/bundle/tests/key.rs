//! What a key does to the choice of transport.

use weft_core::{Env, ErrorKind, Report, Verdict};

fn with_key(body: impl FnOnce(Env)) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("key");
    weft_encryption::create_key_file(&path).unwrap();
    body(Env::default().with("WEFT_KEY_FILE", path.display()).with("NCCL_SOCKET_IFNAME", "=lo"));
}

#[test]
fn auto_takes_tcp_and_says_why_not_the_others() {
    with_key(|env| {
        // Naming a provider would otherwise have libfabric tried, and its defaults supplied.
        let (env, mut report) = (env.with("FI_PROVIDER", "efa"), Report::default());
        assert_eq!(weft_bundle::open(&env, &mut report).unwrap().name(), "tcp");
        assert!(!weft_bundle::may_have_defaults(&env));
        let for_key = report.findings().iter().filter(|finding| {
            finding.verdict == Verdict::Skipped && finding.reason.contains("WEFT_KEY_FILE")
        });
        let skipped: Vec<_> = for_key.map(|finding| finding.subject.as_str()).collect();
        assert_eq!(skipped, ["libfabric", "verbs", "ucx"]);
    });
}

#[test]
fn naming_a_transport_that_cannot_encrypt_is_an_error() {
    with_key(|env| {
        for name in ["libfabric", "verbs", "ucx"] {
            let env = env.clone().with("WEFT_TRANSPORT", name);
            let error = weft_bundle::open(&env, &mut Report::default()).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Usage);
            assert!(error.to_string().contains("cannot encrypt"), "{error}");
        }
    });
}

#[test]
fn a_key_file_that_is_missing_or_unnamed_stops_the_start() {
    for path in ["/no/such/key", ""] {
        let env = Env::default().with("WEFT_KEY_FILE", path);
        let error = weft_bundle::open(&env, &mut Report::default()).err().unwrap();
        assert!(error.to_string().starts_with("WEFT_KEY_FILE"), "{error}");
    }
}
