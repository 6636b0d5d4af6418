"""A stand-in's side of a WebSocket."""

from aiohttp import WSMsgType, web


async def echo(request):
    """Speaks first, as the engines do, and then repeats. A number closes it with that code, and `die` drops it."""
    socket = web.WebSocketResponse(protocols=["realtime"], max_msg_size=0)
    await socket.prepare(request)
    await socket.send_str("hello")
    async for message in socket:
        if message.type is WSMsgType.BINARY:
            await socket.send_bytes(message.data)
        elif message.data == "die":
            request.transport.abort()
        elif message.data.isdigit():
            await socket.close(code=int(message.data))
        else:
            await socket.send_str(message.data)
    return socket
