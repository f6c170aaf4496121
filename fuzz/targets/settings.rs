//! Every setting of the library, and the variables of the launchers.
#![no_main]

use std::sync::LazyLock;
use weft_core::settings::{Declaration, NameFilter, Protocols, Value};
use weft_core::{Env, ErrorKind, Report};

static SETTINGS: LazyLock<Vec<&Declaration>> = LazyLock::new(weft_bundle::settings);
const LAUNCHER: [&str; 7] = [
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "TORCHELASTIC_RUN_ID",
];

libfuzzer_sys::fuzz_target!(|input: (u8, &str)| {
    let (which, text) = (usize::from(input.0), input.1);
    let setting = SETTINGS[which % SETTINGS.len()];
    if let Err(error) = (setting.check)(&Env::default().with(setting.name, text)) {
        assert!(error.kind() == ErrorKind::Usage && error.to_string().starts_with(setting.name));
    }
    Protocols::read(&Env::default().with("NCCL_PROTO", text));
    if let Some(filter) = NameFilter::parse(text) {
        filter.allows("eth0", None);
        filter.allows("mlx5_0", Some(1));
    }
    Env::default().with(text, 1).report_unknown(&[setting], &mut Report::default());

    let values = LAUNCHER.into_iter().zip(text.split(' '));
    let env = values.fold(Env::default(), |env, (name, value)| env.with(name, value));
    if let Ok(launch) = weft_collectives::Launch::from_env(&env) {
        assert!(launch.rank() < launch.ranks() && launch.port() != 0);
    }
});
