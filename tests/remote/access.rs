//! Who may connect, and settings that make no sense.

use std::time::Duration;

use gpu_futures::remote::{Client, Server};
use gpu_futures::{Device, Error, Kernel};
use tokio::net::TcpListener;

use crate::fixtures::{Raw, assert_works, cpu, until_empty};
use crate::wire::Batch;

async fn refusal(client: Client) -> String {
    match client.connect().await {
        Err(Error::DeviceUnavailable { reason, .. }) => reason,
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn only_the_right_token_is_let_in() {
    let builder = Server::builder(&cpu()).token("sésame\n");
    let server = builder.start().await.unwrap();
    let client = Client::new(server.address());
    assert_eq!(refusal(client.clone()).await, "the server needs a token");
    for wrong in ["sesame", "sésam", "sésame!"] {
        assert_eq!(refusal(client.clone().token(wrong)).await, "the token is wrong");
    }
    assert_eq!(server.usage().clients, 0);
    let client = client.token("sésame");
    assert_works(&client.connect().await.unwrap()).await;
    assert!(!format!("{builder:?} {client:?}").contains("same"));
}

#[tokio::test]
async fn the_default_address_is_loopback_and_any_other_needs_a_token() {
    let server = Server::builder(&cpu()).start().await.unwrap();
    assert!(server.address().ip().is_loopback());
    // The limit is refused next, so not even a broken check of the address would bind one.
    for address in ["192.0.2.1:0", "[2001:db8::1]:0", "[::ffff:192.0.2.1]:0"] {
        let builder = Server::builder(&cpu()).address(address.parse().unwrap()).client_limit(0);
        assert!(builder.start().await.unwrap_err().to_string().contains("needs a token"));
        let blank = builder.token(" \n").start().await;
        assert!(matches!(blank, Err(Error::Invalid { what: "token", .. })));
    }
}

#[tokio::test]
async fn off_loopback_both_sides_need_tls_or_an_explicit_exception() {
    let refused = |error: Error| match error {
        Error::Invalid { what, reason } => (what, reason.contains("allow_cleartext")),
        other => panic!("{other}"),
    };
    // A second bad setting is refused next, so that no socket is opened whatever the check does.
    for address in ["192.0.2.1:1", "[2001:db8::1]:1", "[::ffff:192.0.2.1]:1"] {
        let server = Server::builder(&cpu()).address(address.parse().unwrap()).client_limit(0);
        let server = server.token("t");
        assert_eq!(refused(server.start().await.unwrap_err()), ("address", true));
        for allowed in [server.clone().allow_cleartext(), server.tls("", "")] {
            assert_eq!(refused(allowed.start().await.unwrap_err()), ("client limit", false));
        }
    }
    let connect = async |client: Client| refused(client.token("").connect().await.unwrap_err());
    for address in ["192.0.2.1:1", "[2001:db8::1]:1", "localhost.invalid:1"] {
        assert_eq!(connect(Client::new(address)).await, ("address", true));
        assert_eq!(connect(Client::new(address).allow_cleartext()).await, ("token", false));
    }
    for address in ["127.0.0.2:1", "[::1]:1", "[::ffff:127.0.0.1]:1", "LocalHost:1"] {
        assert_eq!(connect(Client::new(address)).await, ("token", false));
    }
}

#[tokio::test]
async fn tls_needs_a_trusted_certificate_for_the_host() {
    let certify = |host: &str| {
        let made = rcgen::generate_simple_self_signed([host.to_owned()]).unwrap();
        (made.cert.pem(), made.signing_key.serialize_pem())
    };
    let (certificate, key) = certify("127.0.0.1");
    let builder = Server::builder(&cpu()).token("t").tls(&certificate, &key);
    assert!(!format!("{builder:?}").contains("key"));
    let server = builder.start().await.unwrap();
    let client = Client::new(server.address()).token("t");
    assert_works(&client.clone().tls(&certificate).connect().await.unwrap()).await;
    assert!(refusal(client.clone().tls(certify("127.0.0.1").0)).await.contains("certificate"));
    refusal(client).await;

    let (misnamed, key) = certify("elsewhere.invalid");
    let server = Server::builder(&cpu()).tls(&misnamed, key).start().await.unwrap();
    assert!(refusal(Client::new(server.address()).tls(misnamed)).await.contains("not valid for"));
    let garbled = Server::builder(&cpu()).tls(certificate, "no key").start().await;
    assert!(matches!(garbled, Err(Error::Invalid { what: "TLS settings", .. })));
}

#[tokio::test]
async fn a_client_of_another_version_is_told_both() {
    let server = Server::builder(&cpu()).start().await.unwrap();
    let status = Raw::<Batch>::connect(server.address(), 1).await.err().unwrap();
    assert!(status.message().contains("version 2 of the protocol and the client version 1"));
}

#[tokio::test]
async fn a_full_server_has_room_again_once_a_client_leaves() {
    let server = Server::builder(&cpu()).client_limit(1).start().await.unwrap();
    let client = Client::new(server.address());
    let first = client.connect().await.unwrap();
    assert!(refusal(client.clone()).await.contains("full"));
    drop(first);
    until_empty(&server).await;
    assert_works(&client.connect().await.unwrap()).await;
}

#[tokio::test]
async fn a_port_that_is_closed_or_never_answers_is_unavailable() {
    let closed = tokio::net::TcpSocket::new_v4().unwrap();
    closed.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    assert!(refusal(Client::new(closed.local_addr().unwrap())).await.contains("refused"));

    let mute = TcpListener::bind("127.0.0.1:0").await.unwrap();
    refusal(Client::new(mute.local_addr().unwrap()).timeout(Duration::from_millis(100))).await;
    let taken = Server::builder(&cpu()).address(mute.local_addr().unwrap()).start().await;
    let Err(Error::System { source, .. }) = taken else { panic!("the address is taken") };
    assert_eq!(source.kind(), std::io::ErrorKind::AddrInUse);
}

#[tokio::test]
async fn bad_settings_are_named() {
    let builder = Server::builder(&cpu());
    let server = builder.start().await.unwrap();
    let address = server.address();
    for text in
        ["".into(), format!("http://{address}"), format!("{address}/x"), format!("a@{address}")]
    {
        let error = Client::new(&text).connect().await.unwrap_err();
        assert!(matches!(error, Error::Invalid { what: "address", .. }), "{text}: {error}");
    }
    let hasty = Client::new(address).timeout(Duration::ZERO).connect().await;
    assert!(matches!(hasty, Err(Error::Invalid { what: "timeout", .. })));

    let with_kernel = async |builder: gpu_futures::remote::ServerBuilder, device: &Device| {
        let kernel = Kernel::builder("k").cpu(|| ()).load(device).await.unwrap();
        // SAFETY: a CPU body has no safety requirements.
        unsafe { builder.kernel(&kernel, |_, _| Ok(())) }
    };
    for (bad, named) in [
        (builder.clone().timeout(Duration::MAX), "timeout"),
        (builder.clone().client_limit(0), "client limit"),
        (builder.clone().memory_limit(0), "memory limit"),
        (builder.clone().stream_limit(5000), "stream limit"),
        (builder.clone().queue_limit(257), "queue limit"),
        (with_kernel(with_kernel(builder.clone(), &cpu()).await, &cpu()).await, "two are named"),
        (with_kernel(builder.clone(), &Device::open("cpu:2").unwrap()).await, "must be on cpu:1"),
    ] {
        let error = bad.start().await.unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
}
