"""The shop's own Flask application, with the assistant mounted under /chat."""

import secrets

from flask import Flask, render_template, session

from examples.shop.assistant import chat


@chat.user_loader
def current_user() -> str | None:
    return session.get("user")


def create_app() -> Flask:
    app = Flask(__name__)
    app.secret_key = secrets.token_hex()

    @app.get("/")
    def home() -> str:
        """Stands for a real sign-in: whoever comes is the one customer."""
        session["user"] = "customer"
        return render_template("home.html")

    chat.init_app(app, url_prefix="/chat")
    return app
