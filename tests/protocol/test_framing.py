import socket

import pytest

from selfright.protocol.framing import FramedSocket, frame


@pytest.fixture
def ends():
    first, second = socket.socketpair()
    with first, second:
        yield FramedSocket(first, bytes), FramedSocket(second, bytes)


def test_a_stream_cut_at_every_byte_gives_the_same_messages(ends):
    sender, receiver = ends
    messages, received = [b"", b"one", b"x" * 300], []
    for byte in b"".join(map(frame, messages)):
        sender.socket.send(bytes([byte]))
        received += receiver.read()
    assert received == messages and receiver.open


def test_two_ends_that_both_send_more_than_a_socket_holds_do_not_block(ends):
    large = bytes(range(256)) * 20_000
    for end in ends:
        end.send(large)
    assert all(end.has_unsent for end in ends)
    received = []
    while len(received) < 2:
        received += ends[0].receive() + ends[1].receive()
    assert received == [large, large]


def test_a_peers_final_message_is_read_even_after_a_send_to_it_has_failed(ends):
    survivor, peer = ends
    peer.send(b"cause")
    peer.close()
    survivor.send(b"unheard")
    assert isinstance(survivor.error, BrokenPipeError) and not survivor.has_unsent
    assert (survivor.receive(60), survivor.open) == ([b"cause"], True)
    assert (survivor.receive(60), survivor.open) == ([], False)
