//! Serves one page over HTTP, with a fixed number of threads and bounded memory and patience.

use crate::exit::Result;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

const THREADS: usize = 8;
const MAX_REQUEST: usize = 16 << 10;
/// How long a client has to ask, and again to take the answer.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn serve(socket: &TcpListener, page: impl Fn() -> Result<String> + Sync) -> ! {
    let work = || -> ! {
        loop {
            match socket.accept() {
                // A client that leaves or stalls harms only itself.
                Ok((client, _)) => drop(answer(client, &page)),
                // Descriptors or memory have run out, which may pass.
                Err(_) => thread::sleep(Duration::from_millis(100)),
            }
        }
    };
    thread::scope(|scope| {
        (1..THREADS).for_each(|_| drop(scope.spawn(work)));
        work()
    })
}

fn answer(mut client: TcpStream, page: impl Fn() -> Result<String>) -> io::Result<()> {
    let request = read_request(&mut client)?;
    let request = request.as_ref().map(|(method, path)| (method.as_str(), path.as_str()));
    let (status, body) = match request {
        None => ("400 Bad Request", "this server speaks plain HTTP/1\n".into()),
        Some(("GET" | "HEAD", "/metrics")) => match page() {
            Ok(page) => ("200 OK", page),
            Err(failure) => ("500 Internal Server Error", failure.message + "\n"),
        },
        Some(("GET" | "HEAD", _)) => ("404 Not Found", "the counters are at /metrics\n".into()),
        Some(_) => ("405 Method Not Allowed", "use GET\n".into()),
    };
    let response = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if matches!(request, Some(("HEAD", _))) { "" } else { &body }
    );
    let (mut unsent, start) = (response.as_bytes(), Instant::now());
    while !unsent.is_empty() {
        client.set_write_timeout(time_left(start))?;
        unsent = &unsent[client.write(unsent)?..];
    }
    Ok(())
}

/// The method and the path, or `None` if what came is no request.
fn read_request(client: &mut TcpStream) -> io::Result<Option<(String, String)>> {
    let (mut bytes, mut len, start) = ([0; MAX_REQUEST], 0, Instant::now());
    loop {
        client.set_read_timeout(time_left(start))?;
        match client.read(&mut bytes[len..])? {
            0 => return Ok(None),
            more => len += more,
        }
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        match request.parse(&bytes[..len]) {
            Ok(httparse::Status::Partial) => {}
            Ok(httparse::Status::Complete(_)) => {
                let path = request.path.and_then(|target| target.split('?').next());
                return Ok(request.method.map(String::from).zip(path.map(String::from)));
            }
            Err(_) => return Ok(None),
        }
    }
}

/// A socket refuses a timeout of zero, which ends the exchange.
fn time_left(start: Instant) -> Option<Duration> {
    Some(PATIENCE.saturating_sub(start.elapsed()))
}
