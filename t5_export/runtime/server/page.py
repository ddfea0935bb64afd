"""The page at /, for trying a model by hand."""

import html
import importlib.resources
import secrets

from aiohttp import web

from .exchange import Exchange

# Read now: with --reload, this version's directory may be deleted while its code still runs.
_TEMPLATE = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")


async def show(exchange: Exchange) -> web.Response:
    nonce = secrets.token_hex(16)
    page = _TEMPLATE.replace("$nonce", nonce).replace("$model", html.escape(exchange.settings.shown_name))
    policy = f"default-src 'none'; connect-src 'self'; script-src 'nonce-{nonce}'; style-src 'nonce-{nonce}'"
    return web.Response(text=page, content_type="text/html", headers={"Content-Security-Policy": policy})
