//! Shows the log of plugins and linked transports on stderr, as `NCCL_DEBUG` asks.

use crate::output::note;
use std::fmt::{Debug, Write};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber, field::Field};
use weft_core::Env;

pub fn install() {
    let level = Env::capture().get("NCCL_DEBUG").map(str::to_uppercase);
    let level = match level.as_deref() {
        Some("WARN") => Level::WARN,
        Some("INFO" | "ABORT" | "TRACE") => Level::INFO,
        _ => return,
    };
    tracing::subscriber::set_global_default(Lines(level)).expect("it is installed once");
}

/// Prints each event. Nothing here opens a span.
struct Lines(Level);

impl Subscriber for Lines {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = format!("[{}] {}", std::process::id(), event.metadata().level());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        note(&line);
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
