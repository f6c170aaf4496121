//! `weft metrics`: prints or serves the counters for Prometheus.

use super::{HostSnapshot, fields, server};
use crate::exit::{Failure, Result, Status};
use crate::output::{Output, note};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use weft_core::Env;
use weft_encryption::KEY_FILE;

/// Print or serve the counters of this host's ranks, for Prometheus
///
/// Shows the processes of your own user, or all of them to root. Whoever can reach the address of
/// --listen sees the same. HTTP is not encrypted, so with WEFT_KEY_FILE set that must be loopback.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  weft metrics
  weft metrics --json
  weft metrics --listen                 (http://127.0.0.1:9738/metrics)
  weft metrics --listen 0.0.0.0:9738    (for a Prometheus on another host)")]
pub struct Args {
    /// Serve them over HTTP, on loopback unless an address is given
    #[arg(long, value_name = "[ADDRESS:]PORT", num_args = 0..=1, default_missing_value = "9738")]
    #[arg(value_parser = address)]
    listen: Option<SocketAddr>,
}

fn address(text: &str) -> Result<SocketAddr, &'static str> {
    let on_loopback = text.parse().map(|port| (Ipv4Addr::LOCALHOST, port).into());
    on_loopback.or_else(|_| text.parse()).map_err(|_| "expected 9738, 0.0.0.0:9738 or [::]:9738")
}

pub fn main(args: Args, output: &mut Output) -> Result<Status> {
    let Some(address) = args.listen else { return print(output) };
    // Prometheus cannot speak Noise.
    if Env::capture().contains(KEY_FILE) && !address.ip().to_canonical().is_loopback() {
        return Err(Failure::usage(format!(
            "{KEY_FILE} is set, and HTTP on {address} would not be encrypted; listen on loopback \
             behind a TLS proxy, or unset it for this command"
        )));
    }
    let bound = TcpListener::bind(address).and_then(|socket| Ok((socket.local_addr()?, socket)));
    let (address, socket) = bound.map_err(|cause| {
        Failure::usage(format!("cannot listen on {address}: {cause}; give --listen another"))
    })?;
    let url = format!("http://{address}/metrics");
    note(&format!("serving {url}"));
    output.document(&serde_json::json!({ "url": url }))?;
    server::serve(&socket, || HostSnapshot::take().map(|host| fields::exposition(&host)))
}

/// Prints one snapshot.
pub fn print(output: &mut Output) -> Result<Status> {
    let host = HostSnapshot::take()?;
    host.explain();
    match output.json {
        true => output.document(&fields::document(&host))?,
        false => output.text(&fields::exposition(&host))?,
    }
    Ok(Status::passed(host.problems.is_empty()))
}
